//! Owner rules: owners for a program that cannot be changed, by patterns in its stacks.

use anyhow::{Context, bail, ensure};
use ptally_base::Diagnostic;
use ptally_formats::saved::with_plain_spaces;
use ptally_ledger::owners::fault_of;
use ptally_store::{CallsiteId, FrameId, Mapping, StackTree};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::io::Read;
use std::path::Path;

const BUILT_IN: &str = include_str!("built_in.rules");
const LARGEST_FILE: u64 = 1 << 20;
const FORM: &str = "a rule looks like `libfoo.so*!outer; inner_* => my/owner`";

/// What one frame must be.
#[derive(Clone)]
struct Step {
    module: String,
    function: String,
}

#[derive(Clone)]
struct Rule {
    /// Innermost first.
    steps: Vec<Step>,
    owner: String,
}

/// Rules, in their order of preference.
pub struct Rules(Vec<Rule>);

/// Whether `text` fits `pattern`, in which `*` stands for any text.
fn fits(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = text.strip_prefix(parts.next().unwrap_or_default()) else {
        return false;
    };
    let Some(last) = parts.next_back() else {
        return rest.is_empty();
    };
    let after_middle = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    after_middle.is_some_and(|rest| rest.ends_with(last))
}

/// A `#` after a space starts a comment, unless a digit follows as in `tab #2`.
fn without_comment(line: &str) -> &str {
    let mut starts = line.match_indices(" #").map(|(at, _)| at);
    let start = starts.find(|at| !line[at + 2..].starts_with(|c: char| c.is_ascii_digit()));
    &line[..start.unwrap_or(line.len())]
}

impl Rule {
    fn parse(line: &str) -> anyhow::Result<Self> {
        ensure!(
            !line.contains([char::REPLACEMENT_CHARACTER, '\0']),
            Diagnostic::new("it is not UTF-8").help("save the file as UTF-8")
        );
        let line = without_comment(line);
        let Some((pattern, owner)) = line.split_once("=>") else {
            bail!(Diagnostic::new("it has no `=>`").help(FORM));
        };
        let owner = owner.trim();
        if let Some(fault) = fault_of(owner) {
            bail!(Diagnostic::new(format!("the owner `{owner}` {fault}")).help(FORM));
        }
        let step = |text: &str| {
            let qualified = text
                .split_once('!')
                .filter(|(module, _)| !module.ends_with("operator"));
            let (module, function) = qualified.unwrap_or(("*", text));
            let [module, function] = [module, function].map(|part| part.trim().to_owned());
            ensure!(
                !module.is_empty() && !function.is_empty(),
                Diagnostic::new("a frame's pattern is empty").help(FORM)
            );
            Ok(Step { module, function })
        };
        let steps = pattern.rsplit(';').map(step).collect::<Result<_, _>>()?;
        Ok(Self {
            steps,
            owner: owner.to_owned(),
        })
    }
}

impl Rules {
    /// The rules in the file at `path`, if one is given, and then those that come with ptally.
    pub fn load(path: Option<&Path>) -> anyhow::Result<Self> {
        let read = |path: &Path| {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?
                .take(LARGEST_FILE)
                .read_to_end(&mut bytes)?;
            ensure!(
                (bytes.len() as u64) < LARGEST_FILE,
                "it is too large to be a file of rules"
            );
            Self::parse(&ptally_base::decode(&bytes))
        };
        let own = path.map(|path| {
            read(path).with_context(|| format!("cannot read the owner rules in {}", path.display()))
        });
        let own = own.transpose()?.into_iter().flat_map(|rules| rules.0);
        Ok(Self(own.chain(Self::parse(BUILT_IN)?.0).collect()))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let text = with_plain_spaces(text);
        let lines = (1..).zip(
            text.split('\n')
                .flat_map(|line| line.trim_end().split('\r'))
                .map(str::trim),
        );
        let rules = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let rules =
            rules.map(|(number, line)| Rule::parse(line).with_context(|| format!("line {number}")));
        Ok(Self(rules.collect::<Result<_, _>>()?))
    }

    /// The rules that can match at all. Most recordings are left with none, and their stacks need
    /// not be loaded.
    pub(super) fn for_modules(&self, modules: &[Mapping]) -> Self {
        let is_there = |step: &Step| {
            modules
                .iter()
                .any(|module| fits(&step.module, module.file_name()))
        };
        Self(
            self.0
                .iter()
                .filter(|rule| rule.steps.iter().all(is_there))
                .cloned()
                .collect(),
        )
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn matcher<'a>(&'a self, stacks: &StackTree, modules: &[Mapping]) -> Matcher<'a> {
        let modules: FxHashMap<_, _> = modules
            .iter()
            .map(|module| (module.id, module.file_name()))
            .collect();
        let steps = || {
            let rules = self.0.iter().enumerate();
            rules.flat_map(|(rule, Rule { steps, .. })| {
                steps
                    .iter()
                    .enumerate()
                    .map(move |(at, step)| ((rule, at), step))
            })
        };
        let mut known = FxHashMap::<_, Hits>::default();
        let hits_of = |frame| {
            let hits = stacks.functions(FrameId(frame)).map(|function| {
                let (name, mapping) = (stacks.name(&function), function.mapping);
                let find = || {
                    let module = mapping.and_then(|id| modules.get(&id)).unwrap_or(&"");
                    let fitting = steps().filter(|(_, step)| {
                        fits(&step.function, name) && fits(&step.module, module)
                    });
                    fitting.map(|(place, _)| place).collect()
                };
                known.entry((name, mapping)).or_insert_with(find).clone()
            });
            hits.filter(|hits| !hits.is_empty()).collect()
        };
        let mut matcher = Matcher {
            rules: &self.0,
            ..Matcher::default()
        };
        if !self.is_empty() {
            matcher.hits = (0..stacks.frame_count() as u32).map(hits_of).collect();
            matcher.find_paths(stacks);
        }
        matcher
    }
}

/// The steps that one function fits, each as the indices of its rule and of itself.
type Hits = Vec<(usize, usize)>;

/// Rules applied to the frames of one recording.
#[derive(Default)]
pub(super) struct Matcher<'a> {
    rules: &'a [Rule],
    /// By frame: those of its functions that fit any step, innermost first.
    hits: Vec<Vec<Hits>>,
    /// The stacks that are left of only the frames that have any: each one's leaf, and the rest of
    /// it. The first is empty.
    paths: Vec<(FrameId, u32)>,
    /// By call site: its place in `paths`.
    path_of: Vec<u32>,
    /// By path, once it was asked for.
    owners: FxHashMap<u32, Option<&'a str>>,
}

impl<'a> Matcher<'a> {
    fn find_paths(&mut self, stacks: &StackTree) {
        let mut known = FxHashMap::default();
        self.paths.push(Default::default());
        self.path_of.reserve_exact(stacks.callsites().len());
        for (frame, parent) in stacks.callsites() {
            let mut path = parent.map_or(0, |parent| self.path_of[parent.index()]);
            if !self.hits[frame.index()].is_empty() {
                let longer = (frame, path);
                path = *known.entry(longer).or_insert_with(|| {
                    self.paths.push(longer);
                    self.paths.len() as u32 - 1
                });
            }
            self.path_of.push(path);
        }
    }

    /// The owner by the rule that matches nearest to the allocation; of several, the longest and
    /// then the first.
    pub fn owner_of(&mut self, callsite: CallsiteId) -> Option<&'a str> {
        let path = *self.path_of.get(callsite.index())?;
        let known = self.owners.get(&path).copied();
        let owner = known.unwrap_or_else(|| self.owner_of_path(path));
        *self.owners.entry(path).or_insert(owner)
    }

    fn owner_of_path(&self, path: u32) -> Option<&'a str> {
        // By rule: how many steps have matched, and where the first did.
        let mut progress = vec![(0, 0); self.rules.len()];
        let at = |path: u32| (path != 0).then(|| self.paths[path as usize]);
        let frames = std::iter::successors(at(path), |&(_, rest)| at(rest));
        let functions = frames.flat_map(|(frame, _)| &self.hits[frame.index()]);
        for (depth, hits) in functions.enumerate() {
            // Backwards, so that one function does not stand for two steps of a rule.
            for &(rule, step) in hits.iter().rev() {
                let (matched, first) = progress[rule];
                if matched == step {
                    progress[rule] = (step + 1, if step == 0 { depth } else { first });
                }
            }
        }
        let complete = self
            .rules
            .iter()
            .zip(progress)
            .filter(|(rule, (matched, _))| *matched == rule.steps.len());
        let (rule, _) = complete.min_by_key(|&(_, (matched, first))| (first, Reverse(matched)))?;
        Some(&rule.owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        assert!(fits("a*b*c", "abc") && fits("*é*", "aéb") && fits("ab", "ab") && fits("*", ""));
        assert!(!fits("ab", "abc") && !fits("ab*b", "ab") && !fits("*a*a", "a"));
    }
}
