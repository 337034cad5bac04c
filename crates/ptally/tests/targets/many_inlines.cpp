// Much inlined library code, to compare symbolizers on. Some functions have no linkage name.

#include <algorithm>
#include <iostream>
#include <map>
#include <regex>
#include <string>
#include <vector>

namespace shop {
namespace {

struct Till {
    __attribute__((always_inline)) void ring() const {
        __asm__ volatile(".globl marker\nmarker: nop");
    }
};

__attribute__((noinline)) void close_day(const Till &till, int) { till.ring(); }

}  // namespace
}  // namespace shop

int main(int argc, char **argv) {
    const std::regex word("[a-z]+");
    std::map<std::string, int> counts;
    for (const std::string &text : std::vector<std::string>(argv, argv + argc)) {
        for (std::sregex_iterator at(text.begin(), text.end(), word), end; at != end; ++at) {
            counts[at->str()]++;
        }
    }
    std::vector<std::pair<std::string, int>> ranked(counts.begin(), counts.end());
    std::stable_sort(ranked.begin(), ranked.end(),
                     [](const auto &a, const auto &b) { return a.second > b.second; });
    for (const auto &[name, count] : ranked) {
        std::cout << name << ' ' << count << '\n';
    }
    shop::close_day(shop::Till{}, argc);
}
