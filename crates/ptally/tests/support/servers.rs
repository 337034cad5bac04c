//! Real servers, each on a socket or a pipe of its own in a scratch folder.
#![allow(
    dead_code,
    reason = "each test binary uses its own part of this module"
)]

use crate::support::{Running, Scratch, eventually, stdout_of};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Redis {
    pub server: Running,
    scratch: Scratch,
}

impl Redis {
    const SOCKET: &str = "redis.sock";

    /// Starts `program`, and fills it with small and large keys.
    pub fn start(program: &Path) -> Self {
        let scratch = Scratch::new();
        let mut command = scratch.command(program, &["--port", "0", "--save", ""]);
        command.args([
            "--unixsocket",
            Self::SOCKET,
            "--enable-debug-command",
            "yes",
        ]);
        let mut server = Running::start(&mut command);
        while !(server.line().to_lowercase()).contains("ready to accept connections") {}
        let redis = Self { server, scratch };
        redis.ask("debug populate 200000 small 100");
        redis.ask("debug populate 400 large 50000");
        redis
    }

    pub fn client(&self, program: &str) -> Command {
        self.scratch.command(program, &["-s", Self::SOCKET])
    }

    fn ask(&self, command: &str) -> String {
        stdout_of(self.client("redis-cli").args(command.split(' ')))
    }

    /// One of the numbers in `INFO`.
    pub fn figure(&self, name: &str) -> u64 {
        let info = self.ask("info");
        let value = (info.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap().trim().parse().unwrap()
    }
}

/// A backend of PostgreSQL that serves its standard input.
pub struct Postgres {
    pub backend: Running,
    _scratch: Scratch,
}

impl Postgres {
    pub fn program(name: &str) -> PathBuf {
        let mut releases = std::fs::read_dir("/usr/lib/postgresql").unwrap();
        releases
            .next()
            .unwrap()
            .unwrap()
            .path()
            .join("bin")
            .join(name)
    }

    pub fn start() -> Self {
        let scratch = Scratch::new();
        stdout_of(&mut scratch.command("chmod", &["777", "."]));
        // It refuses to run as root.
        let user: &[&str] = match stdout_of(Command::new("id").arg("-u")).trim() {
            "0" => &["--reuid=nobody", "--regid=nogroup", "--clear-groups"],
            _ => &[],
        };
        let postgres = |program: &str, args: &[&str]| {
            let mut command = scratch.command("setpriv", user);
            command.arg(Self::program(program)).args(args);
            command
        };
        let new = ["--no-sync", "--no-locale", "-D", "data"];
        stdout_of(&mut postgres("initdb", &new));
        let single = ["--single", "-F", "-D", "data", "postgres"];
        Self {
            backend: Running::start(&mut postgres("postgres", &single)),
            _scratch: scratch,
        }
    }

    /// Runs a query of one number, and returns that.
    pub fn number(&mut self, query: &str) -> u64 {
        writeln!(self.backend.child.stdin.as_mut().unwrap(), "{query}").unwrap();
        loop {
            if let Some((_, value)) = self.backend.line().split_once(" = \"") {
                return value.split('"').next().unwrap().parse().unwrap();
            }
        }
    }
}

impl Drop for Postgres {
    /// At the end of its input it removes its shared memory.
    fn drop(&mut self) {
        self.backend.child.stdin = None;
        self.backend.finish();
    }
}

/// The system's php-fpm, with one worker.
pub struct PhpFpm {
    pub master: Running,
    scratch: Scratch,
}

impl PhpFpm {
    pub fn program() -> String {
        let release = "echo PHP_MAJOR_VERSION, '.', PHP_MINOR_VERSION;";
        let release = stdout_of(Command::new("php").args(["-r", release]));
        format!("/usr/sbin/php-fpm{release}")
    }

    /// `settings` are more lines for its pool.
    pub fn start(settings: &str) -> Self {
        let scratch = Scratch::new();
        let [socket, log, file] = ["socket", "log", "fpm.conf"].map(|name| scratch.path(name));
        let text = format!(
            "error_log = {}\n[pool]\nlisten = {}\npm = static\npm.max_children = 1\n\
             php_value[memory_limit] = -1\n{settings}\n",
            log.display(),
            socket.display()
        );
        std::fs::write(&file, text).unwrap();
        let mut command = Command::new(Self::program());
        let master = Running::start(command.args(["-F", "-R", "-y"]).arg(file));
        eventually("php-fpm listens", || UnixStream::connect(&socket).is_ok());
        Self { master, scratch }
    }

    pub fn worker(&self) -> String {
        let file = format!("/proc/{0}/task/{0}/children", self.master.pid());
        let mut worker = String::new();
        eventually("php-fpm has a worker", || {
            worker = std::fs::read_to_string(&file).unwrap().trim().to_owned();
            !worker.is_empty()
        });
        worker
    }

    /// Has `code` run, and returns the connection, which ends with the request.
    pub fn request(&self, code: &str) -> UnixStream {
        const BEGIN: u8 = 1;
        const PARAMETERS: u8 = 4;
        const INPUT: u8 = 5;
        let script = self.scratch.path("script.php");
        std::fs::write(&script, format!("<?php {code}")).unwrap();
        let mut parameters = Vec::new();
        let path = script.to_str().unwrap();
        for (name, value) in [("REQUEST_METHOD", "GET"), ("SCRIPT_FILENAME", path)] {
            parameters.extend(
                [name, value]
                    .map(|text| (text.len() as u32 | 1 << 31).to_be_bytes())
                    .concat(),
            );
            parameters.extend([name, value].concat().bytes());
        }
        let mut stream = UnixStream::connect(self.scratch.path("socket")).unwrap();
        let as_responder = [0, 1, 0, 0, 0, 0, 0, 0];
        let records: [(u8, &[u8]); 4] = [
            (BEGIN, &as_responder),
            (PARAMETERS, &parameters),
            (PARAMETERS, &[]),
            (INPUT, &[]),
        ];
        for (kind, body) in records {
            let [high, low] = (body.len() as u16).to_be_bytes();
            let header = [1, kind, 0, 1, high, low, 0, 0];
            stream.write_all(&[&header, body].concat()).unwrap();
        }
        stream
    }

    /// Runs `code` to its end.
    pub fn serve(&self, code: &str) {
        self.request(code).read_to_end(&mut Vec::new()).unwrap();
    }

    /// Runs `code`, and leaves the worker waiting in that request. Returns `memory_get_usage()`.
    pub fn hold(&self, code: &str) -> (u64, UnixStream) {
        let file = self.scratch.path("used");
        let wait = format!("file_put_contents({file:?}, memory_get_usage()); sleep(9999);");
        let (stream, mut used) = (self.request(&format!("{code} {wait}")), None);
        eventually("the script has run", || {
            used = (std::fs::read_to_string(&file).ok()).and_then(|text| text.parse().ok());
            used.is_some()
        });
        (used.unwrap(), stream)
    }
}

impl Drop for PhpFpm {
    /// Only a master that is asked to end takes its worker along.
    fn drop(&mut self) {
        stdout_of(Command::new("kill").arg(self.master.pid()));
        self.master.finish();
    }
}
