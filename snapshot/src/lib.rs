//! Layers, extent maps, the pager and the compressed store.
