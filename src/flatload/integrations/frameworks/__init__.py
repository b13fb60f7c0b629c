"""What each framework needs beyond the engine. A module here is imported when its framework is."""
