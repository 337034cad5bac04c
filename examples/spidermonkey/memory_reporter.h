// A ptally reporter for one SpiderMonkey context.
#pragma once

#include "ptally.h"

#include <jsapi.h>

#include <string>
#include <vector>

class MemoryReporter {
  public:
    struct NamedRealm {
        std::string name;
        JS::HandleObject global;
    };

    // Make it before much client code has run, and reach safe points only on the context's thread.
    MemoryReporter(JSContext *cx, std::vector<NamedRealm> realms);
    ~MemoryReporter() { ptally_reporter_remove(handle_); }
    MemoryReporter(const MemoryReporter &) = delete;
    MemoryReporter &operator=(const MemoryReporter &) = delete;

  private:
    void report() const;

    JSContext *cx_;
    std::vector<NamedRealm> realms_;
    // The engine has one table of bytecode and one of source text. This much was there at first.
    size_t selfHostedBytecode_ = 0;
    size_t selfHostedSource_ = 0;
    ptally_reporter handle_ = 0;
};
