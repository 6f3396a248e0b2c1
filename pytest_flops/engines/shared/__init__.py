"""What both engines use to patch a framework and to leave a model as it was."""
