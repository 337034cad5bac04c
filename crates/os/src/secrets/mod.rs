//! Masks what looks like a secret in a command's arguments, before they are stored.

mod names;
mod scanner;

use names::{Secrecy, secrecy};
use ptally_process::Pid;
use scanner::{Scanner, is_in_name};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

const MASK: &str = "***";
/// A shorter secret is recognized only where it stands by itself.
const DISTINCTIVE: usize = 8;
/// A shorter one is masked by its name alone, and not remembered.
const SHORTEST: usize = 4;
const MOST_REMEMBERED: usize = 256;

/// Finds secrets by their names, and remembers them to know them again without.
#[derive(Clone)]
pub struct Masker {
    is_on: bool,
    known: Vec<String>,
    /// The names of variables, which are the same in most processes.
    judged: BTreeMap<String, Secrecy>,
}

impl Default for Masker {
    /// One that knows the secrets in our own environment.
    fn default() -> Self {
        let mut masker = Self {
            is_on: true,
            known: Vec::new(),
            judged: BTreeMap::new(),
        };
        for (name, value) in std::env::vars_os() {
            masker.learn_variable(name.as_bytes(), value.as_bytes());
        }
        masker
    }
}

impl Masker {
    /// One that keeps arguments whole.
    pub fn off() -> Self {
        Self {
            is_on: false,
            known: Vec::new(),
            judged: BTreeMap::new(),
        }
    }

    /// Takes note of the secrets in the environment of `pid`, and returns it, if it can be read.
    pub fn learn_environment_of(&mut self, pid: Pid) -> Option<Vec<u8>> {
        let read = || std::fs::read(format!("/proc/{pid}/environ")).ok();
        let environment = self.is_on.then(read)??;
        for variable in environment.split(|&byte| byte == 0) {
            let mut parts = variable.splitn(2, |&byte| byte == b'=');
            if let (Some(name), Some(value)) = (parts.next(), parts.next()) {
                self.learn_variable(name, value);
            }
        }
        Some(environment)
    }

    /// What the name of a variable says of its value.
    fn secrecy_of(&mut self, name: &str) -> Secrecy {
        self.judged.get(name).copied().unwrap_or_else(|| {
            let found = secrecy(name);
            if self.judged.len() < MOST_REMEMBERED {
                self.judged.insert(name.to_owned(), found);
            }
            found
        })
    }

    fn learn_variable(&mut self, name: &[u8], value: &[u8]) {
        let (name, value) = (
            String::from_utf8_lossy(name),
            String::from_utf8_lossy(value),
        );
        if self.secrecy_of(&name).covers(&value) {
            self.learn(&value);
        } else if value.contains("://") {
            (Scanner::new(&value).run().into_iter()).for_each(|secret| self.learn(&value[secret]));
        }
    }

    fn learn(&mut self, secret: &str) {
        let secret = secret.trim().trim_matches(['"', '\'']);
        if secret.len() >= SHORTEST && !self.known.iter().any(|known| known == secret) {
            if self.known.len() == MOST_REMEMBERED {
                // The first ones are from our own environment, which cannot be learned again.
                self.known.remove(MOST_REMEMBERED / 2);
            }
            self.known.push(secret.to_owned());
        }
    }

    /// The words of a command, masked.
    pub fn mask_words(&mut self, words: &[OsString]) -> Vec<String> {
        let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
        let masked = self.mask(&words.join("\0"));
        masked.split('\0').map(str::to_owned).collect()
    }

    /// Arguments with a NUL between each two, masked.
    pub fn mask(&mut self, arguments: &str) -> String {
        if !self.is_on {
            return arguments.to_owned();
        }
        let mut secrets = Scanner::new(arguments).run();
        for secret in &secrets {
            self.learn(&arguments[secret.clone()]);
        }
        // A database's password is often its program's name.
        let program = arguments.find(['\0', ' ']).unwrap_or(arguments.len());
        for known in &self.known {
            let places = arguments[program..].match_indices(known.as_str());
            let places = places.map(|(at, _)| program + at..program + at + known.len());
            secrets.extend(places.filter(|place| {
                let (before, after) = (&arguments[..place.start], &arguments[place.end..]);
                known.len() >= DISTINCTIVE
                    || !(before.ends_with(is_in_name) || after.starts_with(is_in_name))
            }));
        }
        secrets.sort_by_key(|secret| secret.start);
        let (mut masked, mut done) = (String::new(), 0);
        for secret in secrets {
            if secret.start > done {
                masked.extend([&arguments[done..secret.start], MASK]);
            }
            done = done.max(secret.end);
        }
        masked + &arguments[done..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `|` stands between arguments.
    fn masked(line: &str) -> String {
        let mut masker = Masker {
            is_on: true,
            known: Vec::new(),
            judged: BTreeMap::new(),
        };
        masker.learn_variable(b"DEPLOY_TOKEN", b"from-the-environment");
        masker.learn_variable(b"DB_PW", b"tiny");
        masker.learn_variable(b"DATABASE_URL", b"postgres://me:in-a-url@db/x");
        masker.learn_variable(b"PWD", b"/home/me/work");
        masker.learn_variable(b"TOKENIZERS_PARALLELISM", b"parallel");
        masker.mask(&line.replace('|', "\0")).replace('\0', "|")
    }

    #[test]
    fn what_stands_in_angle_brackets_is_masked_and_nothing_else() {
        for line in [
            "a|--password=<x y;z>|b",
            "a|--token|<s3 cret>|--api-key|<k>|--verbose",
            "java|-Ddb.password=<1234>|-DclientSecret=<é>|-Dspring.datasource.username=me",
            "env|PGPASSWORD=<x>|AWS_SECRET_ACCESS_KEY=<a/b+c>|MYSQL_PWD=<y>|psql",
            "env|SECRET_KEY_BASE=<abc>|DB_PASSWORD_PROD=<def>|STRIPE_KEY=<sk_live_1234567890>",
            "curl|-H|Authorization: Bearer <a.b-c>|-H|X-Api-Key: <k1>|-u|me:<pw>|host",
            "curl|-H|Cookie: <a=1; b=2>|http://h/?access_token=<t>&page=2",
            "curl|-d|{\"user\": \"me\", \"password\": \"<x y>\", \"n\": 1}",
            "sh|-c|PGPASSWORD=<x> psql -h db; b --token <y> && c --secret='<p q>' d",
            "sh|-ec|curl -H \"Authorization: Basic <dTpw>\" -H 'X-Token: <t>' \"h?token=<u>\" z",
            "sh|-c|a \"--password=<x y>\" --password \"<p\\\"q>\" b",
            "sh|-c|curl -d \"{\\\"token\\\":\\\"<t>\\\"}\" h",
            "a|postgres://me:<p@ss>@db:5432/x|redis://:<a/b>@h|--dsn=me:<pw>@tcp(db)/x",
            "git|clone|https://<ghp_0123456789abcdefghij>@host/a|smtp://me@a.org:<pw>@host",
            "a|Server=db;Password=<x>;User=me|--set|db.password=<y>|--env=API_TOKEN=<z>",
            "mysql|-p<x>|db",
            "sshpass|-p|<x>|ssh|-p|22|host",
            "redis-server|--requirepass|<x>|--port|1",
            "openssl|rsa|-passin|<pass:x>",
            "worker --password <x> --queue mail",
            "a|<from-the-environment>|-x<from-the-environment>|<tiny>|destiny",
            "a|--password=<said-twice>|<said-twice>",
            "a|--max-tokens|100|--password-file|/run/pw|--token-ttl=30|--tokenizer|gpt2",
            "a|--no-password|host|--password-stdin|x|--password|--verbose|--use-token=true",
            "a|--key=2,2n|--key|tls/server.key|--auth|none|-pass|1|--secret-name|db|--author=me",
            "a|/home/me/work|parallel|https://host:8080/a@v1|ssh://git@host:22/a|git@host:a/b",
            "docker|run|-p|80:80|-v|secret:/run|redis:7@sha256:00|token.c|Token::new",
            "mysql|-p|db",
            "redis-cli|auth|<x>",
            "redis-cli|hello|3|auth|bob|<x>",
            "openssl|enc|-k|<x>|-in|a",
            "redis-cli|config|set|requirepass|<x>",
            "psql|-c|ALTER USER a WITH PASSWORD '<x y>'",
            "mysql|-e|create user a identified by '<x>'; select 1 order by 'a'",
            "a|PRAGMA key='<Zq9xZq9x>'|h?key=<Zq9x1234>|jdbc:oracle:thin:scott/<x>@h",
            "a|<in-a-url>|--key|created_at|git|auth|login",
        ] {
            let parts = line.split(['<', '>']).enumerate();
            let expected: String =
                (parts.map(|(index, part)| if index % 2 == 1 { MASK } else { part })).collect();
            assert_eq!(masked(&line.replace(['<', '>'], "")), expected);
        }
    }

    #[test]
    fn fuzz_arguments() {
        let whole = "sh|-c|curl -u é:é -H \"Authorization: Bearer é\" --token 'é' a://é:é@é/ \\\"pw\\\":\\\"é|mysql|-pé";
        ptally_fuzz::run(3000, |random| {
            let mut bytes = whole.as_bytes().to_vec();
            random.damage(&mut bytes);
            let line = random.garble_text(&String::from_utf8_lossy(&bytes));
            let count = |text: &str| text.matches(['|', '\0']).count();
            assert_eq!(count(&masked(&line)), count(&line));
        });
    }
}
