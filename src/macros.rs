//! What many public types have in common.

/// The three accessors that every tower middleware has.
macro_rules! accessors {
    () => {
        /// Returns a reference to the inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// Returns a mutable reference to the inner service.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// Consumes this service and returns the inner one.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}

/// A `Debug` that shows only the name, for a type whose parts are not `Debug` or may hold a secret.
macro_rules! opaque_debug {
    ($name:ident $(<$($parameter:ident),+>)?) => {
        impl $(<$($parameter),+>)? std::fmt::Debug for $name $(<$($parameter),+>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

/// A `Display` that shows what `as_str` returns.
macro_rules! display_as_str {
    ($name:ident) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

/// The two methods of a `Body` that passes on the frames of its field `body`.
macro_rules! same_size_as_body {
    () => {
        fn is_end_stream(&self) -> bool {
            self.body.is_end_stream()
        }

        fn size_hint(&self) -> SizeHint {
            self.body.size_hint()
        }
    };
}

/// Methods of a trait that return a field through the type's own method of the same name.
macro_rules! same_as_inherent {
    ($(fn $name:ident(self: $receiver:ty) -> $value:ty;)+) => {$(
        fn $name(self: $receiver) -> $value {
            self.$name()
        }
    )+};
}
