"""What each library of modules does differently, one library to a file."""
