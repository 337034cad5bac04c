// The page's data, as `page/` of the analysis crate writes it. Times are milliseconds since
// the recording's start, and sizes are bytes.

/** The part `head`. A diff has one process, whose two sides are the times 0 and 1. */
interface Head {
  version: string;
  command: string | null;
  outcome: string | null;
  /** What must be known before any figure is read. */
  warnings: string[];
  /** About the whole run. Of a diff, it has only findings. */
  answer: Answer;
  /** The process that it is about, if any has a ledger. */
  subject: number | null;
  /** Milliseconds since 1970. */
  started: number | null;
  duration: number;
  /** Mean bytes between heap samples; 0 if every block was recorded. */
  interval: number | null;
  heapPeakTime: number | null;
  /** What a diff compares. */
  sides?: [string, string];
  holderChanges?: { root: string; before: number; after: number; trail: string }[] | null;
  /** The times at which the figures by stack change. */
  steps: number[];
  /** The same for CPU samples, which have times of their own. */
  cpuSteps: number[];
  metrics: Metric[];
  processes: Process[];
  threads: { name: string; tid: number; process: number }[];
  /** The places in `threads` of those that are not idle, if waits were recorded. */
  busyThreads?: number[];
  /** The site of the wait that the answer names. */
  leadingWait?: number | null;
  notes: string[];
  bands: { name: string; title: string; row: string }[];
  glossary: { meaning: string; remedy: string }[];
}

interface Metric {
  name: string;
  title: string;
  meaning: string;
  kind: "level" | "flow" | "peak" | "held" | "compared";
  /** In a diff: the totals before and after. */
  totals?: [number, number];

  unit: "bytes" | "nanoseconds" | "samples" | "calls" | "faults";
}

interface Process {
  pid: number;
  name: string;
  command: string;
  /** Whether it did no more than exec another program. */
  isStub: boolean;
  start: number;
  end: number | null;
  /** The kernel's high-water mark; 0 if it is unknown. */
  peakRss: number;
  /** Only the largest few have one, and the subject's is the head's. */
  answer: Answer | null;
  heapPeak: number;
  heapPeakTime: number | null;
  ledgers: LedgerPoint[];
}

/** A ledger on the timeline. Its rows are in the part `ledger-ID`, if the page has room for it. */
interface LedgerPoint {
  id: number;
  time: number;
  reason: string;
  rss: number;
  bands: number[];
}

/** The part `ledger-ID`. */
interface LedgerPart {
  ledger: Ledger;
  findings: Finding[];
  tree: Row;
  /** Its figures for the rows of the part `range-PROCESS`, by their ids. */
  inRange: Record<number, RowFigures>;
  ownerTree: OwnerRow | null;
  holders: { tree: OwnerRow; notes: string[] } | null;
}

interface RowName {
  name: string;
  path: string;
  /** Its place in the glossary. */
  help: number | null;
  /** Whether it stands for several lesser rows, which are its children. */
  isGathered: boolean;
}

interface RowFigures {
  resident: number;
  /** The part of that which no other process maps; null if it is not known. */
  private: number | null;
  swapped: number;
  /** Of its least well known leaf, and whether any other is better known. */
  how: How;
  isMixed: boolean;
  bands: number[];
}

/** A row of a ledger, and all below it. */
interface Row extends RowName, RowFigures {
  /** In a range, its resident bytes at the start. */
  before?: number;
  privateBefore?: number | null;
  children: Row[];
}

/** The part `range-PROCESS`: the rows of all ledgers of a process that has several. */
interface RangeRow extends RowName {
  id: number;
  children: RangeRow[];
}

type How = "counted" | "estimated" | "guessed";

/** `json::Ledger` of the formats crate. */
interface Ledger {
  rss: number;
  pss: number;
  swapped: number;
  huge: number;
  hugetlb: number;
  peak_rss: number | null;
  carried_from?: number;
  page_tables: number | null;
  outside?: { name: string; bytes: number }[];
  hooks_saw: number | null;
  heaps: {
    allocator: string;
    live_blocks: number;
    not_resident: number;
    predicted_release: number;
  }[];
  reconciliation: Reconciliation | null;
  cgroup: { path: string; charge: number; limit: number | null; terms: Term[] } | null;
  owners?: OwnerTree | null;
  picture?: PagePicture;
  censuses: { title: string; rows: { name: string; count: number; bytes: number }[] }[];
  unexplained_ranges: { start: number; end: number; resident: number }[];
  overlaps: { labels: [string, string] }[];
  notes: string[];
}

interface OwnerTree {
  problems: string[];
  unclaimed?: { bytes: number; stack: string[] }[];
}

interface OwnerRow {
  name: string;
  path: string;
  bytes: number;
  how: How;
  description: string | null;
  children: OwnerRow[];
}

interface Reconciliation {
  requested: number | null;
  standard_error: number | null;
  to_live: Term[];
  live: number;
  counter: { name: string; value: number | null; terms: Term[] } | null;
  to_rss: Term[];
}

interface Term {
  name: string;
  bytes: number;
}

interface PagePicture {
  page_size: number;
  pages_per_tile: number;
  row_starts: number[];
  live: string;
  pinned: string;
  releasable: string;
}

interface Finding {
  bytes: number;
  text: string;
  remedy: string;
  saving: string | null;
  stacks: { bytes: number; text: string }[];
  /** The metric that has those stacks. */
  metric: string | null;
}

interface Answer {
  verdict: string;
  time: number | null;
  /** The metric that has the stacks of the largest row. */
  metric: string | null;
  findings: Finding[];
  waiting?: {
    verdict: string;
    remedy: string | null;
    stacks: { nanos: number; text: string }[];
  } | null;
  /** The functions that lead the profiles of which no finding speaks. */
  leaders: { title: string; line: string; value: number; total: number; metric: string }[];
}

/** The part `lanes`. The last of `states` is running, and the others are the reasons of waits. */
interface LanesPart {
  states: string[];
  /** When each ends. */
  steps: number[];
  lanes: Lane[];
}

/** A thread, or several together. */
interface Lane {
  label: string;
  count: number;
  isIdle: boolean;
  /** Their places in the head's `threads`. */
  threads: number[];
  /** Nanoseconds by state. */
  totals: number[];
  /** By step, and then by state. */
  percents: number[][];
}

/** An element of the part `map-ID`. */
interface MapRow {
  range: string;
  protection: string;
  label: string;
  totals: MapTotals;
}

type MapTotals = Record<
  "resident" | "dirty" | "swapped" | "committed" | "reserved" | "pieces",
  number
>;
