"""Files and folders: writing them safely, and finding them on the hub."""
