//! Whose code a function is, in a language that has a runtime.

use std::str::FromStr;

/// Declares an enum whose variants have names in recordings and in JSON.
macro_rules! named {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$doc])* $variant,)+
        }

        impl $name {
            /// Its name in recordings and in JSON.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl FromStr for $name {
            type Err = ();

            fn from_str(name: &str) -> Result<Self, ()> {
                match name {
                    $($text => Ok(Self::$variant),)+
                    _ => Err(()),
                }
            }
        }
    };
}

named! {
    /// A language whose runtime describes its own functions.
    Language {
        /// As CPython runs it.
        Python = "python",
        /// Or any other language that HotSpot runs.
        Java = "java",
        /// As V8 runs it.
        JavaScript = "javascript",
        /// Compiled, with the runtime linked in.
        Go = "go",
    }
}

named! {
    /// Who wrote a function. The nearer to the user, the earlier it sorts.
    Origin {
        /// The program's own code.
        Client = "client",
        /// A library that was installed with it.
        Package = "package",
        /// The runtime, or its standard library.
        BuiltIn = "built-in",
    }
}

/// A function's language, and who wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Provenance {
    /// What it is written in.
    pub language: Language,
    /// Who wrote it.
    pub origin: Origin,
}
