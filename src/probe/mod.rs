//! What this machine has, and whether a pair of its ports and a peer's can talk.
