//! What people call a workload. A container's name is read from the files that the kubelet, Docker
//! or Podman keep. No daemon is asked, and nothing but the name is taken from a file.

use ptally_base::{open_ordinary, printable};
use ptally_os::cgroup::{Identity, Workload};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

/// As `docker ps` shows an id.
const SHORT_ID: usize = 12;
/// Kubernetes allows no longer name.
const LONGEST_NAME: usize = 253;
const LARGEST_FILE: u64 = 16 << 20;

/// The labels of a workload's series. Those that do not apply are empty.
#[derive(Clone, Default)]
pub struct Name {
    pub name: String,
    pub kind: &'static str,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// It is made of an id, for want of better.
    pub is_stand_in: bool,
}

impl Name {
    pub fn of(kind: &'static str, name: &str) -> Self {
        Self {
            name: printable(&name[..name.floor_char_boundary(LONGEST_NAME)]).into_owned(),
            kind,
            ..Self::default()
        }
    }

    fn container(kind: &'static str, name: &str) -> Self {
        Self {
            container: name.to_owned(),
            ..Self::of(kind, name)
        }
    }

    fn in_pod(namespace: &str, pod: &str, container: &str) -> Self {
        Self {
            name: format!("{namespace}/{pod}/{container}"),
            namespace: namespace.to_owned(),
            pod: pod.to_owned(),
            ..Self::container("kubernetes", container)
        }
    }
}

/// Whether a runtime could have given this name. A user's own files may say anything.
fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    (1..=LONGEST_NAME).contains(&text.len()) && text.chars().all(is_allowed)
}

fn text(path: &Path) -> Option<String> {
    let mut text = String::new();
    let file = open_ordinary(path, |status| status.len() <= LARGEST_FILE).ok()?;
    file.take(LARGEST_FILE).read_to_string(&mut text).ok()?;
    Some(text)
}

fn json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_str(&text(path)?).ok()
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// The names on a host at one moment. Each list is read when it is first needed.
pub struct Directory<'a> {
    root: &'a Path,
    /// By short id.
    kubernetes: OnceCell<BTreeMap<String, Name>>,
    /// Namespaces and names by uid.
    pods: OnceCell<BTreeMap<String, [String; 2]>>,
    /// Of root, or of a user.
    engines: BTreeMap<Option<u32>, Engines>,
}

struct Engines {
    docker_folders: Vec<PathBuf>,
    /// Names by id.
    podman: BTreeMap<String, String>,
}

impl<'a> Directory<'a> {
    /// Of the host whose files are under `root`.
    pub fn new(root: &'a Path) -> Self {
        Self {
            root,
            kubernetes: OnceCell::new(),
            pods: OnceCell::new(),
            engines: BTreeMap::new(),
        }
    }

    pub fn name(&mut self, workload: &Workload) -> Name {
        match &workload.identity {
            Identity::Unit(path) => Name::of("systemd", path),
            Identity::Cgroup(path) => Name::of("cgroup", path),
            Identity::Container {
                id, pod: Some(uid), ..
            } => self.in_kubernetes(&id[..SHORT_ID], uid, workload),
            Identity::Container { id, user, .. } => {
                let root = self.root;
                let engines = self.engines.entry(*user);
                let found = engines.or_insert_with(|| Engines::of(root, *user)).name(id);
                found.unwrap_or_else(|| Name {
                    is_stand_in: true,
                    ..Name::container("container", &id[..SHORT_ID])
                })
            }
        }
    }

    fn in_kubernetes(&self, id: &str, uid: &str, workload: &Workload) -> Name {
        // The kubelet links each container's log as POD_NAMESPACE_CONTAINER-ID.log.
        let link = |file: String| {
            let (names, id) = file.strip_suffix(".log")?.rsplit_once('-')?;
            let [pod, namespace, container] = three(names)?;
            Some((
                id.get(..SHORT_ID)?.to_owned(),
                Name::in_pod(namespace, pod, container),
            ))
        };
        let links = || {
            names_in(&self.root.join("var/log/containers"))
                .filter_map(link)
                .collect()
        };
        if let Some(name) = self.kubernetes.get_or_init(links).get(id) {
            return name.clone();
        }
        // It keeps the logs themselves in NAMESPACE_POD_UID.
        let folder = |folder: String| {
            let [namespace, pod, uid] = three(&folder)?;
            Some((uid.to_owned(), [namespace, pod].map(str::to_owned)))
        };
        let folders = || {
            names_in(&self.root.join("var/log/pods"))
                .filter_map(folder)
                .collect()
        };
        // The sandbox has no log. cAdvisor calls it POD.
        let is_sandbox = matches!(workload.pids[..], [only]
            if std::fs::read(format!("/proc/{only}/comm")).is_ok_and(|name| name == b"pause\n"));
        match self.pods.get_or_init(folders).get(uid) {
            Some([namespace, pod]) => Name {
                is_stand_in: !is_sandbox,
                ..Name::in_pod(namespace, pod, if is_sandbox { "POD" } else { id })
            },
            None => Name {
                is_stand_in: true,
                ..Name::container("kubernetes", id)
            },
        }
    }
}

fn three(joined: &str) -> Option<[&str; 3]> {
    let names: [&str; 3] = joined.split('_').collect::<Vec<_>>().try_into().ok()?;
    names.into_iter().all(is_name).then_some(names)
}

impl Engines {
    fn of(root: &Path, user: Option<u32>) -> Self {
        #[derive(Deserialize)]
        struct Daemon {
            #[serde(rename = "data-root")]
            data_root: String,
        }
        #[derive(Deserialize)]
        struct Stored {
            id: String,
            #[serde(default)]
            names: Vec<String>,
        }
        let on_host = |path: &str| root.join(path.trim_start_matches('/'));
        let home = user.and_then(|user| {
            let (users, user) = (text(&on_host("/etc/passwd"))?, user.to_string());
            users
                .lines()
                .find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
                    [_, _, uid, _, _, home, ..] if uid == user => Some(on_host(home)),
                    _ => None,
                })
        });
        // Each is a folder of settings and one of data.
        let rootless = home.map(|home| [home.join(".config"), home.join(".local/share")]);
        let mut docker_folders = vec![on_host("/var/snap/docker/common/var-lib-docker")];
        let mut stores = vec![on_host("/run/containers/storage")];
        for [settings, data] in rootless
            .into_iter()
            .chain([["/etc", "/var/lib"].map(on_host)])
        {
            let daemon = json::<Daemon>(&settings.join("docker/daemon.json"));
            docker_folders.push(daemon.map_or(data.join("docker"), |set| on_host(&set.data_root)));
            let storage = text(&settings.join("containers/storage.conf")).unwrap_or_default();
            stores.extend(storage.lines().find_map(|line| {
                let value = line.trim_start().strip_prefix("graphroot")?;
                value.split(['"', '\'']).nth(1).map(on_host)
            }));
            stores.push(data.join("containers/storage"));
        }
        let drivers = stores.iter().flat_map(|store| {
            ["overlay", "vfs", "btrfs", "zfs"]
                .map(|driver| store.join(format!("{driver}-containers")))
        });
        let lists = drivers.flat_map(|folder| {
            ["containers.json", "volatile-containers.json"].map(|list| folder.join(list))
        });
        let stored = lists
            .filter_map(|list| json::<Vec<Stored>>(&list))
            .flatten();
        Self {
            podman: (stored.filter_map(|one| Some((one.id, one.names.into_iter().next()?))))
                .collect(),
            docker_folders,
        }
    }

    fn name(&self, id: &str) -> Option<Name> {
        /// The file also has the container's environment, which is passed over.
        #[derive(Deserialize)]
        struct Config {
            #[serde(rename = "Name")]
            name: String,
        }
        let named = |kind, name: &str| is_name(name).then(|| Name::container(kind, name));
        let in_docker = |folder: &PathBuf| {
            let config: Config = json(&folder.join(format!("containers/{id}/config.v2.json")))?;
            named("docker", config.name.trim_start_matches('/'))
        };
        (self.podman.get(id).and_then(|name| named("podman", name)))
            .or_else(|| self.docker_folders.iter().find_map(in_docker))
    }
}
