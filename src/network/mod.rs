//! One kind of resource: networks and ports.
