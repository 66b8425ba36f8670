//! One kind of resource: images, from a registry or an archive, in a content-addressed store.
