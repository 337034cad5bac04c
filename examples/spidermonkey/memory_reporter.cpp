// The engine's statistics give totals by realm and zone. A walk of its heap graph then tells which
// part of those is self-hosted.
#include "memory_reporter.h"

#include <js/MemoryMetrics.h>
#include <js/UbiNode.h>

#include <malloc.h>

#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_set>

namespace {

// The engine's measuring callback takes no context.
thread_local ptally_sink sink;

size_t usableSize(const void *block) { return malloc_usable_size(const_cast<void *>(block)); }
size_t claim(const void *block) { return ptally_claim(sink, block, usableSize(block)); }
size_t nothing(const void *) { return 0; }

// Bytes in malloc blocks, and bytes in the collector's chunks and in executable pages.
struct Bytes {
    size_t heap = 0;
    size_t mapped = 0;

    template <class Stats> static Bytes of(const Stats &stats) {
        JS::ServoSizes sizes;
        stats.addToServoSizes(&sizes);
        return {sizes.mallocHeap,
                sizes.gcHeapUsed + sizes.gcHeapUnused + sizes.gcHeapAdmin + sizes.nonHeap};
    }

    void add(const JS::ubi::Node &node) {
        mapped += node.size(nothing);
        heap += node.size(usableSize) - node.size(nothing);
    }

    // Reports as much of `part` as is here, and keeps the rest.
    void report(Bytes part, const std::string &path, const char *description) {
        part = {std::min(part.heap, heap), std::min(part.mapped, mapped)};
        ptally_report(sink, path.c_str(), PTALLY_HEAP, part.heap, description);
        ptally_report(sink, path.c_str(), PTALLY_NON_HEAP, part.mapped, description);
        *this = {heap - part.heap, mapped - part.mapped};
    }

    void reportRest(const std::string &path, const char *description) {
        report(*this, path, description);
    }
};

struct Stats final : JS::RuntimeStats {
    using JS::RuntimeStats::RuntimeStats;

    void initExtraRealmStats(JS::Realm *realm, JS::RealmStats *stats,
                             const JS::AutoRequireNoGC &) override {
        stats->extra = realm;
    }

    void initExtraZoneStats(JS::Zone *zone, JS::ZoneStats *stats,
                            const JS::AutoRequireNoGC &) override {
        stats->extra = zone;
    }
};

struct Split {
    Bytes selfHostedFunctions, selfHostedCode, clientCode;
};

bool isSelfHosted(const JS::ubi::Node &node) {
    const char *file = node.scriptFilename();
    return file && std::string_view(file) == "self-hosted";
}

// Finds each zone's self-hosted scripts, the functions that run them, and all scripts' code.
std::map<JS::Zone *, Split> walkHeap(JSContext *cx) {
    std::map<JS::Zone *, Split> zones;
    JS::ubi::RootList roots(cx);
    const auto [hasRoots, noCollection] = roots.init();
    std::unordered_set<JS::ubi::Node::Id> seen;
    std::vector<JS::ubi::Node> pending;
    if (hasRoots) pending.emplace_back(&roots);
    while (!pending.empty()) {
        const JS::ubi::Node node = pending.back();
        pending.pop_back();
        Split &split = zones[node.zone()];
        const bool isScript = node.scriptFilename() != nullptr;
        if (isSelfHosted(node)) split.selfHostedFunctions.add(node);
        auto edges = node.edges(cx, /* wantNames = */ !node.is<JS::ubi::RootList>());
        for (; edges && !edges->empty(); edges->popFront()) {
            const JS::ubi::Edge &edge = edges->front();
            const std::u16string_view name = edge.name ? edge.name.get() : u"";
            if (isScript && (name == u"baseline-method" || name == u"method")) {
                (isSelfHosted(node) ? split.selfHostedCode : split.clientCode).add(edge.referent);
            } else if (node.is<JSObject>() && isSelfHosted(edge.referent)) {
                split.selfHostedFunctions.add(node);
            }
            if (seen.insert(edge.referent.identifier()).second) pending.push_back(edge.referent);
        }
    }
    return zones;
}

void reportRealm(const std::string &path, const JS::RealmStats &realm, const JS::ZoneStats &zone,
                 const Split &split) {
    Bytes own = Bytes::of(realm), shared = Bytes::of(zone);
    own.report(split.selfHostedFunctions, path + "/self-hosted",
               "Self-hosted functions instantiated in this realm, with their inline caches.");
    own.reportRest(path + "/client/scripts-and-objects", "The realm's other scripts and objects.");

    const size_t used = zone.jitCodesGCHeap + Bytes::of(zone.code).mapped - zone.code.unused;
    shared.report(split.selfHostedCode, path + "/jit/self-hosted",
                  "Baseline and Ion code of self-hosted functions.");
    shared.report(split.clientCode, path + "/jit/client", "Baseline and Ion code of the client.");
    const size_t attributed = split.selfHostedCode.mapped + split.clientCode.mapped;
    shared.report({0, used - std::min(used, attributed)}, path + "/jit/stubs-and-regexps",
                  "Code that no one script owns.");
    shared.report({0, zone.code.unused}, path + "/jit/unused", "Free room in executable pages.");
    shared.report(Bytes::of(zone.unusedGCThings), path + "/gc-unused", "Free cells in arenas.");
    shared.reportRest(path + "/client/strings-and-shapes", "The zone's other cells and tables.");
}

} // namespace

MemoryReporter::MemoryReporter(JSContext *cx, std::vector<NamedRealm> realms)
    : cx_(cx), realms_(std::move(realms)) {
    const auto run = [](ptally_sink to, void *self) {
        sink = to;
        static_cast<MemoryReporter *>(self)->report();
    };
    handle_ = ptally_reporter_add("spidermonkey", run, this, PTALLY_CALLING_THREAD);
    Stats stats(usableSize);
    if (handle_ && JS::CollectRuntimeStats(cx, &stats, nullptr, /* anonymize = */ false)) {
        selfHostedBytecode_ = stats.runtime.scriptData;
        selfHostedSource_ = stats.runtime.sharedImmutableStringsCache;
    }
}

void MemoryReporter::report() const {
    // An anonymous report keeps no "notable" strings or classes apart from the totals.
    Stats stats(claim);
    if (!JS::CollectRuntimeStats(cx_, &stats, nullptr, /* anonymize = */ true)) return;
    auto splits = walkHeap(cx_);

    for (const JS::ZoneStats &zone : stats.zoneStatsVector) {
        const auto named = std::find_if(realms_.begin(), realms_.end(), [&](const auto &realm) {
            return JS::GetObjectZone(realm.global) == zone.extra;
        });
        if (named == realms_.end()) {
            Bytes::of(zone).reportRest("js/runtime/atoms-and-trampolines", "Shared by all realms.");
            continue;
        }
        for (const JS::RealmStats &realm : stats.realmStatsVector) {
            if (realm.extra == JS::GetObjectRealmOrNull(named->global)) {
                reportRealm("js/realm(" + named->name + ")", realm, zone,
                            splits[JS::GetObjectZone(named->global)]);
            }
        }
    }

    const JS::RuntimeSizes &sizes = stats.runtime;
    Bytes runtime = Bytes::of(sizes);
    runtime.report({sizes.selfHostStencil, 0}, "js/self-hosted/shared/stencil",
                   "The compiled form from which self-hosted functions are instantiated.");
    runtime.report({selfHostedBytecode_, 0}, "js/self-hosted/shared/bytecode", "Its bytecode.");
    runtime.report({selfHostedSource_, 0}, "js/self-hosted/shared/source", "Its source text.");
    runtime.report({sizes.temporary, 0}, "js/runtime/temporary", "The parser's scratch memory.");
    runtime.report(Bytes::of(sizes.gc), "js/runtime/nursery", "The nursery and store buffers.");
    runtime.reportRest("js/runtime/tables", "Contexts, atoms, and all clients' bytecode.");
    ptally_report(sink, "js/runtime/gc-unused", PTALLY_NON_HEAP,
                  stats.gcHeapUnusedChunks + stats.gcHeapUnusedArenas + stats.gcHeapChunkAdmin,
                  "Empty arenas and the chunks' headers.");
}
