"""Users' own code: classes that settings name, and the copies of them that a run keeps."""
