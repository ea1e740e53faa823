"""Transcription: from recordings and settings to windows for the engine, and from their tokens to segments."""
