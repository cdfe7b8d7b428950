//! Connections spread over several measured lanes.
