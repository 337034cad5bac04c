// Embeds SpiderMonkey 102 with two realms: one that uses many built-ins, and one that stays idle.
// It reports twice, before and after the work. See README.md.
#include "memory_reporter.h"

#include <js/CompilationAndEvaluation.h>
#include <js/Initialization.h>
#include <js/SourceText.h>
#include <jsapi.h>

#include <cstdio>

namespace {

const JSClass globalClass = {"global", JSCLASS_GLOBAL_FLAGS, &JS::DefaultGlobalClassOps,
                             nullptr,  nullptr,              nullptr};

const char *const work = R"js(
function summarize(numbers) {
  const words = numbers.map(n => String(n).padStart(4, "0")).filter(w => !w.endsWith("7"));
  const groups = new Map(Object.entries(Object.fromEntries(words.map(w => [w, w.repeat(2)]))));
  let total = Array.from(new Set(words)).sort((a, b) => b - a).flatMap(w => [w]).length;
  groups.forEach(text => { total += text.replaceAll("0", "").split("1").length; });
  total += [...words.join(" ").matchAll(/1+/g)].findIndex(match => match.index > 9);
  total += Int32Array.from(numbers).map(n => n * 2).reduce((a, b) => a + b, 0);
  return total + numbers.some(n => n < 0) + numbers.every(n => n >= 0) + numbers.includes(3);
}
const numbers = Array.from({ length: 40 }, (_, index) => index * 3);
var results = [];
for (let round = 0; round < 2000; round++) results.push({ round, total: summarize(numbers) });
)js";

// Each realm gets a zone of its own, since the engine counts strings and code only by zone.
JSObject *newGlobal(JSContext *cx) {
    JS::RealmOptions options;
    options.creationOptions().setNewCompartmentAndZone();
    return JS_NewGlobalObject(cx, &globalClass, nullptr, JS::FireOnNewGlobalHook, options);
}

bool evaluate(JSContext *cx, JS::HandleObject global, const char *code) {
    JSAutoRealm inRealm(cx, global);
    JS::CompileOptions options(cx);
    options.setFileAndLine("client.js", 1);
    JS::SourceText<mozilla::Utf8Unit> source;
    JS::RootedValue result(cx);
    return source.init(cx, code, strlen(code), JS::SourceOwnership::Borrowed) &&
           JS::Evaluate(cx, options, source, &result);
}

bool runRealms(JSContext *cx) {
    JS::RootedObject busy(cx, newGlobal(cx)), idle(cx, newGlobal(cx));
    if (!busy || !idle || !evaluate(cx, busy, "var n = 1") || !evaluate(cx, idle, "var n = 2")) {
        return false;
    }
    MemoryReporter reporter(cx, {{"busy.example", busy}, {"idle.example", idle}});
    ptally_report_now();
    const bool worked = evaluate(cx, busy, work);
    ptally_report_now();
    return worked;
}

// Scopes catch what the engine's own reporter misses, which at start-up is most of the heap. They
// leave mappings alone, because the reporter accounts for those.
ptally_owner blocksOf(const char *path) { return ptally_heap_only(ptally_owner_named(path)); }

JSContext *startEngine() {
    ptally::Scope runtime(blocksOf("js/runtime/start-up"));
    JSContext *cx = JS_Init() ? JS_NewContext(JS::DefaultHeapMaxBytes) : nullptr;
    ptally::Scope selfHosted(blocksOf("js/self-hosted/shared"));
    return cx && JS::InitSelfHostedCode(cx) ? cx : nullptr;
}

} // namespace

int main() {
    JSContext *cx = startEngine();
    if (!cx || !runRealms(cx)) {
        std::fputs("the engine failed\n", stderr);
        return 1;
    }
    JS_DestroyContext(cx);
    JS_ShutDown();
    return 0;
}
