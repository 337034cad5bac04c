//! What to do about some bytes, and the lists of options that allocators read from a variable.

use std::collections::BTreeMap;

/// What to do about some bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Remedy {
    /// The words. If there is no saving, they say why.
    pub text: String,
    /// What it takes off the process's memory, if that can be predicted.
    pub saves: Option<u64>,
    /// The variables to set, each with its whole value, if it is a setting.
    pub environment: BTreeMap<String, String>,
}

impl Remedy {
    /// A call to make, or a change to the program.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// Starting the program with `variables`. The words show them as a shell takes them.
    pub fn setting(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let environment = BTreeMap::from_iter(variables);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+.,:=/".contains(c);
        let words = environment
            .iter()
            .map(|(name, value)| match value.chars().all(is_plain) {
                true => format!("{name}={value}"),
                false => format!("{name}='{}'", value.replace('\'', r"'\''")),
            });
        Self {
            text: format!("set {}", words.collect::<Vec<_>>().join(" ")),
            saves: None,
            environment,
        }
    }

    /// The same with `words` after its own.
    #[must_use]
    pub fn then(mut self, words: &str) -> Self {
        self.text += words;
        self
    }

    /// The same with a prediction.
    #[must_use]
    pub fn saving(self, bytes: u64) -> Self {
        Self {
            saves: Some(bytes),
            ..self
        }
    }
}

/// A variable that holds a list of options, such as `MALLOC_CONF=narenas:2,tcache:false`.
#[derive(Clone, Debug)]
pub struct Options {
    variable: String,
    items: Vec<String>,
    between: &'static str,
    assign: char,
}

impl Options {
    /// The options in `value`, parted by any character of `between`. `assign` follows each key.
    pub fn new(variable: &str, value: Option<&str>, between: &'static str, assign: char) -> Self {
        let items = value.unwrap_or_default().split(|c| between.contains(c));
        Self {
            variable: variable.to_owned(),
            items: (items.filter(|item| !item.is_empty()).map(str::to_owned)).collect(),
            between,
            assign,
        }
    }

    /// The value of `key`. Of several, the last counts.
    pub fn get(&self, key: &str) -> Option<&str> {
        (self.items.iter().rev()).find_map(|item| item.strip_prefix(key)?.strip_prefix(self.assign))
    }

    /// The variable and its whole value, with `changes` in place of what it has for their keys.
    pub fn with(&self, changes: &[(&str, &str)]) -> (String, String) {
        let is_kept = |item: &&String| {
            let key = item.split(self.assign).next();
            !changes.iter().any(|&(changed, _)| Some(changed) == key)
        };
        let new = (changes.iter()).map(|(key, value)| format!("{key}{}{value}", self.assign));
        let items: Vec<_> = self
            .items
            .iter()
            .filter(is_kept)
            .cloned()
            .chain(new)
            .collect();
        (self.variable.clone(), items.join(&self.between[..1]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_keeps_the_other_options() {
        let options = Options::new("CONF", Some("a:1,ab:2,a:3,"), ",", ':');
        assert_eq!((options.get("a"), options.get("b")), (Some("3"), None));
        assert_eq!(options.with(&[("a", "0"), ("c", "4")]).1, "ab:2,a:0,c:4");
    }

    #[test]
    fn a_value_is_quoted_for_the_shell() {
        let remedy = Remedy::setting([("CONF".into(), "a:$(b) 'c".into())]);
        assert_eq!(remedy.text, r"set CONF='a:$(b) '\''c'");
    }
}
