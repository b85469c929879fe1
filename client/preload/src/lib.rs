//! The library that `plait exec` preloads, and the lanes that it shares with the daemon.
