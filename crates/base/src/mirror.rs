//! Keeps a file format's types apart from the model's, without conversions written by hand.

/// A type of a file format that stands for the model's type `M`.
pub trait Mirror<M> {
    /// `model` as it is written.
    fn of(model: &M) -> Self;

    /// What was read, as the model has it.
    fn into_model(self) -> M;
}

/// Declares structs or an enum for serde, each the [`Mirror`] of a type of the model.
///
/// Every field of the model is listed, or is left out by name with `..(a, b)`. So a change to the
/// model stops the build until each format has decided what to do about it.
#[macro_export]
macro_rules! mirror {
    ($(
        $(#[$about:meta])*
        $vis:vis struct $name:ident for $model:path {
            $($(#[$how:meta])* $field:ident: $kind:ty,)*
            $(..($($omitted:ident),+))?
        }
    )+) => {$(
        #[derive(Default, serde::Serialize, serde::Deserialize)]
        $(#[$about])*
        $vis struct $name {
            $($(#[$how])* $field: $kind,)*
        }

        impl $crate::Mirror<$model> for $name {
            fn of(model: &$model) -> Self {
                Self { $($field: $crate::Mirror::of(&model.$field),)* }
            }

            fn into_model(self) -> $model {
                $model {
                    $($field: $crate::Mirror::into_model(self.$field),)*
                    $($($omitted: Default::default(),)+)?
                }
            }
        }
    )+};
    ($(
        $(#[$about:meta])*
        $vis:vis enum $name:ident for $model:path {
            $($(#[$how:meta])* $variant:ident,)*
        }
    )+) => {$(
        #[derive(serde::Serialize, serde::Deserialize)]
        #[allow(missing_docs, reason = "the model describes the variants")]
        $(#[$about])*
        $vis enum $name {
            $($(#[$how])* $variant,)*
        }

        impl $crate::Mirror<$model> for $name {
            fn of(model: &$model) -> Self {
                match model {
                    $(<$model>::$variant => Self::$variant,)*
                }
            }

            fn into_model(self) -> $model {
                match self {
                    $(Self::$variant => <$model>::$variant,)*
                }
            }
        }
    )+};
}

/// A plain value stands for itself, and for any type that merely wraps it.
macro_rules! plain {
    ($($plain:ty),+) => {$(
        impl<M: Clone + From<$plain> + Into<$plain>> Mirror<M> for $plain {
            fn of(model: &M) -> Self {
                model.clone().into()
            }

            fn into_model(self) -> M {
                self.into()
            }
        }
    )+};
}

plain!(bool, u32, u64, i64, f64, String, [String; 2]);
plain!(std::collections::BTreeMap<String, u64>, std::collections::BTreeMap<String, String>);

impl<M, T: Mirror<M>> Mirror<Option<M>> for Option<T> {
    fn of(model: &Option<M>) -> Self {
        model.as_ref().map(T::of)
    }

    fn into_model(self) -> Option<M> {
        self.map(T::into_model)
    }
}

impl<M, T: Mirror<M>> Mirror<Vec<M>> for Vec<T> {
    fn of(model: &Vec<M>) -> Self {
        model.iter().map(T::of).collect()
    }

    fn into_model(self) -> Vec<M> {
        self.into_iter().map(T::into_model).collect()
    }
}

impl<M, N, T: Mirror<M>, U: Mirror<N>> Mirror<(M, N)> for (T, U) {
    fn of((first, second): &(M, N)) -> Self {
        (T::of(first), U::of(second))
    }

    fn into_model(self) -> (M, N) {
        (self.0.into_model(), self.1.into_model())
    }
}
