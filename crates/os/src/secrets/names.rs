//! Which names of options, variables and headers announce a secret.

/// A word that ends so names one: `PGPASSWORD`, `authtoken`.
const ENDINGS: &str = "password passwd passphrase secret token apikey accesskey secretkey privatekey \
    credential credentials requirepass masterauth storepass keypass sshpass dbpass";
/// These do as a whole word, and only the last.
const LAST_WORDS: &str = "pass pw pwd passin passout passwords secrets creds auth authorization \
    bearer cookie jwt pat psk sig signature";
/// Before `key`, these make it a secret one.
const KINDS_OF_KEY: &str = "api access secret private license encryption signing master auth \
    account client app session shared subscription";
/// Before a secret's name, these make a switch, a count or a part of a language model.
const HARMLESS_BEFORE: &str = "no ask skip use prompt show max min num per eos bos pad unk stop \
    public pub sort primary partition cache";
/// After it, these say that the value is only about the secret.
const HARMLESS_AFTER: &str = "file files path dir fd env var stdin command cmd helper provider url \
    uri endpoint name id arn ref type format mode method policy store length len size count limit \
    budget ttl timeout lifetime expiry expiration header prompt required enabled authentication \
    encryption algorithm";
const SWITCHES: &str = "true false yes no on off none null auto";

fn has(list: &str, word: &str) -> bool {
    (list.split(' ')).any(|known| known.eq_ignore_ascii_case(word))
}

/// How sure a name makes it that its value is a secret.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Secrecy {
    None,
    /// A `key`, which may as well be a column or a file.
    Possible,
    /// A word with other uses, as in ffmpeg's `-pass 1`.
    Likely,
    Sure,
}

impl Secrecy {
    /// Whether `value`, under such a name, is to be masked.
    pub fn covers(self, value: &str) -> bool {
        const SHORTEST_KEY: usize = 8;
        let is_file = || {
            let extension = value.rsplit_once('.').unwrap_or_default().1;
            ["/", "./", "../", "~/"]
                .iter()
                .any(|start| value.starts_with(start))
                || has("key pem der json txt", extension)
        };
        match self {
            Self::None => false,
            Self::Possible => {
                // A column's name is shorter, or has only letters and underscores.
                let is_word = value
                    .bytes()
                    .all(|byte| byte.is_ascii_lowercase() || byte == b'_');
                value.len() >= SHORTEST_KEY + if is_word { 4 } else { 0 } && !is_file()
            }
            Self::Likely if value.parse::<u8>().is_ok() || is_file() => false,
            Self::Likely | Self::Sure => !has(SWITCHES, value),
        }
    }
}

/// The words of `db.clientSecret_2` are `db`, `client` and `secret`.
fn words(name: &str) -> Vec<String> {
    let is_one_word = |a: &u8, b: &u8| {
        a.is_ascii_alphabetic()
            && b.is_ascii_alphabetic()
            && !(a.is_ascii_lowercase() && b.is_ascii_uppercase())
    };
    (name.as_bytes().chunk_by(is_one_word))
        .filter(|word| word[0].is_ascii_alphabetic())
        .map(|word| String::from_utf8_lossy(word).to_ascii_lowercase())
        .collect()
}

pub fn secrecy(name: &str) -> Secrecy {
    let words = words(name);
    let judge = |(index, word): (usize, &String)| {
        let (before, after) = (words[..index].last(), &words[index + 1..]);
        let follows = |list| before.is_some_and(|before| has(list, before));
        let secrecy = if ENDINGS.split(' ').any(|ending| word.ends_with(ending))
            || (word == "key" && follows(KINDS_OF_KEY))
        {
            Secrecy::Sure
        } else if after.is_empty() && word == "key" {
            Secrecy::Possible
        } else if after.is_empty() && has(LAST_WORDS, word) {
            Secrecy::Likely
        } else {
            return None;
        };
        let is_harmless =
            follows(HARMLESS_BEFORE) || after.iter().any(|word| has(HARMLESS_AFTER, word));
        (!is_harmless).then_some(secrecy)
    };
    (words.iter().enumerate().find_map(judge)).unwrap_or(Secrecy::None)
}
