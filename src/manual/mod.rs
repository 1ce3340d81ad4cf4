//! The manual. These modules hold only documentation.
//!
//! Start with [`clients`], [`safety`] and [`defaults`]. The rest is for look-up.

/// Includes pages of `docs/`, whose Rust snippets then run as doctests.
///
/// The first definition of a link wins, so those of `links.md` replace the pages' file names.
macro_rules! pages {
    ($($name:ident = $path:literal,)*) => {$(
        #[doc = include_str!("links.md")]
        #[doc = ""]
        #[doc = include_str!($path)]
        pub mod $name {}
    )*};
}

pages! {
    clients = "../../docs/clients.md",
    config = "../../docs/config.md",
    defaults = "../../docs/defaults.md",
    downloads = "../../docs/downloads.md",
    grpc = "../../docs/grpc.md",
    kubernetes = "../../docs/kubernetes.md",
    layers = "../../docs/layers.md",
    load = "../../docs/load.md",
    migrating = "../../docs/migrating.md",
    observing = "../../docs/observing.md",
    pacing = "../../docs/pacing.md",
    presets = "../../docs/presets.md",
    recipes = "../../docs/recipes.md",
    replicas = "../../docs/replicas.md",
    safety = "../../docs/safety.md",
    uploads = "../../docs/uploads.md",
    waits = "../../docs/waits.md",
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
