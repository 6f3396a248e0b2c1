"""What users call: `count`, its report, and formulas over named dims."""
