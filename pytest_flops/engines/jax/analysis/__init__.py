"""Reading operations, memory and module calls off jaxprs. No model code runs here."""
