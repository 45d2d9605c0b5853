"""Where data comes from: files, folders, URLs and the hub."""
