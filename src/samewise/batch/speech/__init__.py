"""The job of `samewise transcribe`: from files and folders of recordings to files of transcripts."""
