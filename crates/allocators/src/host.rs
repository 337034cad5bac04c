//! What sort of program an allocator serves, so that a remedy is given in its terms.

use ptally_process::{Pid, Process};

/// How the name of PHP's library starts, and a symbol of its executables.
const PHP: (&str, &str) = ("libphp", "zend_mm_gc");

/// A program whose users do not write C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    /// HotSpot, with the id that `jcmd` takes.
    Jvm(Pid),
    /// CPython.
    Python,
    /// CRuby.
    Ruby,
    /// PHP.
    Php,
    /// Node.js.
    Node,
    /// Redis, or a fork of it.
    Redis,
    /// nginx.
    Nginx,
    /// PostgreSQL.
    Postgres,
    /// A process of Chromium.
    Chromium,
    /// A process of Firefox.
    Firefox,
    /// Any other.
    Native,
}

impl Host {
    /// The host of `process`, by a symbol of its executable or by its library.
    pub fn of(process: &Process) -> Self {
        let known = [
            (
                Self::Jvm(process.snapshot().pid),
                "libjvm.so",
                "JNI_CreateJavaVM",
            ),
            (Self::Python, "libpython", "Py_Initialize"),
            (Self::Ruby, "libruby", "ruby_init"),
            (Self::Php, PHP.0, PHP.1),
            (Self::Node, "libnode", "node_module_register"),
            (Self::Redis, "redis-server", "zmalloc_used_memory"),
            (Self::Nginx, "nginx", "ngx_cycle"),
            (Self::Postgres, "postgres", "PostmasterMain"),
            (Self::Chromium, "libcef", "ChromeMain"),
            (Self::Firefox, "libxul", "moz_arena_malloc"),
        ];
        let found = (known.into_iter()).find(|&(_, library, symbol)| has(process, library, symbol));
        found.map_or(Self::Native, |(host, ..)| host)
    }

    /// Whether `process` has PHP in it, whatever else it has.
    pub(crate) fn is_php(process: &Process) -> bool {
        has(process, PHP.0, PHP.1)
    }

    /// The server whose program has this `name`, where the process is no longer there to be read.
    pub fn of_server(name: &str) -> Option<Self> {
        match name.split(['-', ':', ' ']).next()? {
            "redis" | "valkey" => Some(Self::Redis),
            "nginx" => Some(Self::Nginx),
            "postgres" | "postmaster" => Some(Self::Postgres),
            _ => None,
        }
    }

    /// For a server or a browser, which its users set up and do not write: how to learn what the live blocks of
    /// its process `pid` are for, and what bounds them.
    pub fn on_live_blocks(self, pid: Pid) -> Option<String> {
        Some(match self {
            Self::Redis => {
                "`redis-cli INFO memory` tells keys (used_memory_dataset) from clients' \
                 buffers (mem_clients_normal). `redis-cli --memkeys` lists the largest keys; \
                 `maxmemory-clients` bounds the buffers"
                    .into()
            }
            Self::Nginx => "each worker allocates for all of worker_connections when it starts, \
                 and buffers for each open connection: lower that, or the *_buffers settings"
                .into(),
            Self::Postgres => format!(
                "`SELECT pg_log_backend_memory_contexts({pid})` logs what it is for, such as \
                 sorts, prepared statements or cached catalogs"
            ),
            Self::Chromium => {
                "a trace with the category `disabled-by-default-memory-infra` splits \
                 it by component, such as array buffers, images and fonts"
                    .into()
            }
            Self::Firefox => "Measure in `about:memory` splits it by tab and by component".into(),
            _ => return None,
        })
    }

    /// How to have glibc's `malloc_trim` called.
    pub(crate) fn trim(self) -> String {
        let call = match self {
            Self::Jvm(pid) => return format!("run `jcmd {pid} System.trim_native_heap`"),
            Self::Python => "ctypes.CDLL(None).malloc_trim(0)",
            Self::Ruby => {
                "require 'fiddle'; Fiddle::Function.new(Fiddle::Handle::DEFAULT['malloc_trim'], [:size_t], :int).call(0)"
            }
            Self::Node => return "have an add-on call `malloc_trim(0)` after a busy phase".into(),
            _ => "malloc_trim(0)",
        };
        format!("call `{call}` after a busy phase")
    }

    /// How to have jemalloc purge all its arenas.
    pub(crate) fn purge(self) -> &'static str {
        match self {
            Self::Redis => "`redis-cli MEMORY PURGE`",
            _ => "`mallctl(\"arena.4096.purge\")`",
        }
    }
}

/// Whether `process` has loaded `library`, or its executable exports `symbol`.
fn has(process: &Process, library: &str, symbol: &str) -> bool {
    let mut modules = process.modules().iter();
    let program = modules.find(|module| module.is_executable());
    process.module(library).is_some()
        || program.is_some_and(|own| process.symbol_in(own, symbol).is_some())
}
