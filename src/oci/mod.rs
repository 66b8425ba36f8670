//! A way in: runc's command line.
