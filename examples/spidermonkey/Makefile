# Needs libmozjs-102-dev and pkg-config. `make OUT=FOLDER` builds elsewhere.
OUT ?= .
CXXFLAGS ?= -O1 -g -Wall -Wextra

$(OUT)/two-realms: main.cpp memory_reporter.cpp memory_reporter.h
	$(CXX) -std=c++17 -fno-rtti $(CXXFLAGS) -I../../crates/reporter/include \
		$(shell pkg-config --cflags mozjs-102) -o $@ $(filter %.cpp,$^) \
		$(shell pkg-config --libs mozjs-102)
