//! A way in: the front, with its HTTP API.
