//! Finds the values in a command line that their names or places mark as secrets.

use super::names::{Secrecy, secrecy};
use std::ops::Range;

/// Programs, and the one-letter option by which each takes a password.
const SHORT_OPTIONS: [(&str, &str, Form); 17] = [
    ("mysql", "-p", Form::Attached),
    ("mariadb", "-p", Form::Attached),
    ("7z", "-p", Form::Attached),
    ("mongo", "-p", Form::Either),
    ("sshpass", "-p", Form::Either),
    ("login", "-p", Form::Either),
    ("redis-", "-a", Form::Either),
    ("valkey-", "-a", Form::Either),
    ("redis-", "auth", Form::Login),
    ("redis-", "AUTH", Form::Login),
    ("openssl", "-k", Form::Either),
    ("ldap", "-w", Form::Either),
    ("sqlcmd", "-P", Form::Either),
    ("mosquitto_", "-P", Form::Either),
    ("ipmitool", "-P", Form::Either),
    ("curl", "-u", Form::AfterUser),
    ("curl", "--user", Form::AfterUser),
];

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// `-pSECRET` only.
    Attached,
    /// That, or `-p SECRET`.
    Either,
    /// `-u USER:SECRET`.
    AfterUser,
    /// `auth SECRET`, or `auth USER SECRET`.
    Login,
}

pub fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

fn is_gap(c: char) -> bool {
    c == '\0' || c.is_whitespace()
}

/// One pass over the arguments. Any of them may be a script, a header, a URL or JSON.
pub struct Scanner<'a> {
    text: &'a str,
    /// Where the current argument starts.
    argument: usize,
    /// Whether it is code for a shell, or a title that a process gave itself.
    is_script: bool,
    /// The quote that is open in it.
    quote: Option<char>,
    /// Which of [`SHORT_OPTIONS`] apply, by the programs named so far.
    options: Vec<(&'static str, Form)>,
    /// Up to here, no `@` ends a password.
    no_login_before: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            text,
            argument: 0,
            is_script: true,
            quote: None,
            options: Vec::new(),
            no_login_before: 0,
        }
    }

    pub fn run(mut self) -> Vec<Range<usize>> {
        let (mut found, mut at) = (Vec::new(), 0);
        while let Some(c) = self.text[at..].chars().next() {
            if is_in_name(c) {
                let name = at..self.until(at, |c| !is_in_name(c));
                let secret = (self.short_option(&name))
                    .or_else(|| self.named(&name))
                    .or_else(|| self.login(name.end))
                    .filter(|secret| !secret.is_empty());
                at = secret.as_ref().map_or(name.end, |secret| secret.end);
                let skipped = self
                    .text
                    .get(name.end..secret.as_ref().map_or(0, |s| s.start));
                for (offset, c) in skipped.unwrap_or_default().char_indices() {
                    self.pass(name.end + offset, c);
                }
                found.extend(secret);
            } else {
                self.pass(at, c);
                at += c.len_utf8();
            }
        }
        found
    }

    fn pass(&mut self, at: usize, c: char) {
        match c {
            '\0' => {
                let last = &self.text[self.argument..at];
                self.is_script = last.starts_with('-') && last.ends_with('c') && last.len() <= 5;
                (self.argument, self.quote) = (at + 1, None);
            }
            '"' | '\'' if self.quote.is_none() => self.quote = Some(c),
            _ if self.quote == Some(c) => self.quote = None,
            ';' | '|' | '&' | '\n' if self.is_script && self.quote.is_none() => {
                self.options.clear()
            }
            _ => {}
        }
    }

    /// Where the first character from `start` on is that `ends`, or else where the text ends.
    fn until(&self, start: usize, ends: impl FnMut(char) -> bool) -> usize {
        (self.text[start..].find(ends)).map_or(self.text.len(), |length| start + length)
    }

    /// The value at `start`. If it `is_whole`, it fills its argument or its quotes.
    fn value(&self, start: usize, is_whole: bool) -> Range<usize> {
        let rest = &self.text[start..];
        if is_whole {
            return start..self.until(start, |c| c == '\0' || Some(c) == self.quote);
        } else if rest.starts_with("\\\"") {
            return start + 2..self.until(start + 2, |c| "\0\\".contains(c));
        }
        // As a shell reads a word.
        let opening = rest.chars().next().filter(|c| "\"'".contains(*c));
        let (mut inner, mut is_escaped, mut is_first) = (None, false, true);
        let end = self.until(start, |c| {
            match c {
                '\0' => return true,
                _ if std::mem::take(&mut is_escaped) => {}
                '\\' if inner != Some('\'') => is_escaped = true,
                _ if inner == Some(c) => inner = None,
                _ if inner.is_some() => {}
                _ if Some(c) == self.quote && !is_first => return true,
                '"' | '\'' => inner = Some(c),
                ',' | '}' if opening.is_some() => return true,
                _ if c.is_whitespace() || ";&|".contains(c) => return true,
                _ => {}
            }
            is_first = false;
            false
        });
        match opening {
            Some(quote) if end > start + 1 && self.text[..end].ends_with(quote) => {
                start + 1..end - 1
            }
            _ => start..end,
        }
    }

    /// The argument, or within one the word, after the gap at `at`.
    fn next_word(&self, at: usize) -> Option<Range<usize>> {
        let word = match self.text[at..].chars().next()? {
            '\0' => at + 1..self.until(at + 1, |c| c == '\0'),
            ' ' | '\t' => self.value(self.until(at, |c| c != ' ' && c != '\t'), false),
            _ => return None,
        };
        let text = &self.text[word.clone()];
        let is_option = text.starts_with("--") || (text.starts_with('-') && text.len() <= 2);
        (!is_option).then_some(word)
    }

    fn fills_argument(&self, name: &Range<usize>) -> bool {
        match self.quote {
            Some(quote) => self.text[..name.start].ends_with(quote),
            None => name.start == self.argument && !self.is_script,
        }
    }

    fn short_option(&mut self, name: &Range<usize>) -> Option<Range<usize>> {
        let word = &self.text[name.clone()];
        for (program, option, form) in SHORT_OPTIONS {
            if word.starts_with(program)
                && self.text[name.end..].starts_with(is_gap)
                && !self.options.contains(&(option, form))
            {
                self.options.push((option, form));
            }
        }
        let is_given = |(option, _): &(&str, Form)| {
            word == *option || (option.len() == 2 && word.starts_with(option))
        };
        let (option, form) = self.options.remove(self.options.iter().position(is_given)?);
        let start = name.start + option.len();
        let value = match self.text[start..].chars().next()? {
            c if !is_gap(c) => self.value(start, self.fills_argument(name)),
            _ if form == Form::Attached => return None,
            _ => self.next_word(start)?,
        };
        match form {
            Form::AfterUser => {
                Some(value.start + self.text[value.clone()].find(':')? + 1..value.end)
            }
            Form::Login => (self.next_word(value.end))
                .filter(|word| !word.is_empty())
                .or(Some(value)),
            _ => Some(value),
        }
    }

    /// The value in `NAME=X`, `NAME: X`, `"NAME": "X"`, `--NAME X`, `Bearer X` or SQL's `NAME 'X'`.
    fn named(&self, name: &Range<usize>) -> Option<Range<usize>> {
        let (word, rest) = (&self.text[name.clone()], &self.text[name.end..]);
        let unquoted = rest.trim_start_matches(['\\', '"', '\'', ']']);
        let is_key = unquoted.len() < rest.len();
        let sign = self.text.len() - unquoted.trim_start_matches(' ').len();
        let is_one_of = |words: &[&str]| words.iter().any(|one| word.eq_ignore_ascii_case(one));
        let is_quoted_next = rest.starts_with(" '") || rest.starts_with(" \"");
        if is_quoted_next && is_one_of(&["by"]) {
            let before = self.text[..name.start].trim_end().as_bytes();
            let is_password = before
                .last_chunk::<10>()?
                .eq_ignore_ascii_case(b"identified");
            return self.next_word(name.end).filter(|_| is_password);
        }
        let is_option = word.starts_with('-')
            || is_one_of(&["bearer", "requirepass", "masterauth"])
            || (is_quoted_next && is_one_of(&["password"]));
        let is_assigned = self.text[sign..].starts_with(['=', ':']);
        let secrecy = Some(word).filter(|_| is_option || is_assigned).map(secrecy);
        let secrecy = secrecy.filter(|&secrecy| secrecy != Secrecy::None)?;
        let is_whole = !is_key && self.fills_argument(name);
        let mut value = if !is_assigned {
            self.next_word(sign.min(self.text.len() - unquoted.len()))?
        } else if rest.starts_with('=') {
            self.value(sign + 1, is_whole)
        } else if self.text[sign + 1..].starts_with(['/', ':']) {
            // A scheme, a volume or a scope.
            return None;
        } else {
            self.value(self.until(sign + 1, |c| c != ' '), is_whole)
        };
        let text = &self.text[value.clone()];
        let scheme = text.split(' ').next().unwrap_or_default();
        if ["bearer", "basic", "token", "digest"].contains(&&*scheme.to_ascii_lowercase()) {
            let after = value.start + scheme.len();
            value = match after < value.end {
                true => after + 1..value.end,
                false if self.text[after..].starts_with(' ') => self.next_word(after)?,
                false => value,
            };
            return Some(value).filter(|value| value.start > after);
        }
        secrecy.covers(text).then_some(value)
    }

    /// The password in `SCHEME://USER:X@HOST` or `USER:X@HOST`, or a token in the user's place.
    fn login(&mut self, name_end: usize) -> Option<Range<usize>> {
        const SHORTEST_TOKEN: usize = 20;
        if !self.text[name_end..].starts_with(':') || name_end < self.no_login_before {
            return None;
        }
        let end = self.until(name_end, |c| is_gap(c) || Some(c) == self.quote);
        let rest = &self.text[name_end + 1..end];
        if !rest.contains('@') {
            self.no_login_before = end;
            return None;
        }
        // Oracle's is `thin:USER/X@HOST`.
        if self.text[..name_end].ends_with(":thin") || self.text[..name_end].ends_with(":oci") {
            return Some(name_end + 2 + rest.find('/')?..name_end + 1 + rest.rfind('@')?);
        }
        let Some(address) = rest.strip_prefix("//") else {
            let (password, host) = rest.split('/').next()?.rsplit_once('@')?;
            return (!host.starts_with("sha256:"))
                .then(|| name_end + 1..name_end + 1 + password.len());
        };
        let start = name_end + 3;
        let first = address.split(['/', '?']).next()?;
        let user = first.split([':', '@']).next()?;
        let after_user = start + user.len();
        if first[user.len()..].starts_with('@') && !first.rsplit_once('@')?.0.contains(':') {
            return (user.len() >= SHORTEST_TOKEN).then_some(start..after_user);
        }
        let (user, after_colon) = first.split_once(':')?;
        // People leave a `/` or an `@` in a password unescaped, but digits before a `/` are a port.
        let sign = match first.rfind('@') {
            Some(sign) => sign,
            None if after_colon.bytes().all(|byte| byte.is_ascii_digit()) => return None,
            None => address.find('@')?,
        };
        Some(start + user.len() + 1..start + sign).filter(|password| password.start < password.end)
    }
}
