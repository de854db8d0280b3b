"""The motion head: each cell's speed and direction, against its own normal."""
