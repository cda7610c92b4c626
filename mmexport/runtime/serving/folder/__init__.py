"""`mmexport batch`: one question about each file of a folder, answered into a table or files."""
