// Only ever compiled: instantiating these templates gives the compiler deep and varied stacks.
#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

template <int N> struct Tagged {
    std::string text;
    bool operator<(const Tagged &other) const { return text < other.text; }
};

template <int N> size_t exercise(const std::string &text) {
    std::deque<Tagged<N>> queue(3, {text});
    std::sort(queue.begin(), queue.end());
    std::map<Tagged<N>, std::shared_ptr<std::function<int()>>> table;
    table[queue.front()] = std::make_shared<std::function<int()>>([] { return N; });
    return table.size();
}

size_t everything(const std::string &text) {
    return exercise<1>(text) + exercise<2>(text);
}
