"""The HTML reports. Each is one file, without scripts or requests."""
