// Builds and drops an inverted index, again and again: many small blocks behind inlined code.
#include <list>
#include <map>
#include <random>
#include <string>

using Index = std::map<std::string, std::list<std::string>>;

static Index build(std::minstd_rand &random) {
    Index index;
    for (int document = 0; document < 4000; document++) {
        std::string title = "a document with the number " + std::to_string(document);
        for (int word = 0; word < 12; word++)
            index["some searchable term " + std::to_string(random() % 9000)].push_back(title);
    }
    return index;
}

int main(int argc, char **argv) {
    int times = argc > 1 ? std::stoi(argv[1]) : 1;
    std::minstd_rand random;
    size_t terms = 0;
    for (int round = 0; round < 36 * times; round++)
        terms += build(random).size();
    return terms == 0;
}
