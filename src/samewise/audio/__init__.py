"""From a recording to the windows of features that Whisper reads."""
