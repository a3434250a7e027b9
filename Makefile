# A front end for CMake. The README describes the targets.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
CTEST ?= ctest
DEB_BUILD ?= build-deb
DIST ?= dist

.PHONY: all demo test bench deb clean

all:
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS)

demo:
	scripts/setup build
	$(MAKE) all
	$(BUILD)/bin/tutti run -n 2 $(BUILD)/bin/all_reduce_perf -b 8 -e 16M -f 4

test:
	scripts/setup test
	$(MAKE) demo CMAKE_FLAGS="-DTUTTI_TESTS=ON $(CMAKE_FLAGS)"
	$(CTEST) --test-dir $(BUILD) --parallel $(JOBS) --label-exclude long --output-on-failure --no-tests=error

bench:
	scripts/setup test
	$(MAKE) all
	python3 bench/host/run.py --build $(BUILD)

deb:
	scripts/setup package
	eval "$$(dpkg-buildflags --export=sh)" && $(MAKE) all BUILD=$(DEB_BUILD) \
	    CMAKE_FLAGS="-DCMAKE_BUILD_TYPE=None -DCMAKE_INSTALL_PREFIX=/usr -DTUTTI_SYSTEM_PACKAGE=ON $(CMAKE_FLAGS)"
	cpack --config $(DEB_BUILD)/CPackConfig.cmake -B $(DIST)

clean:
	cmake --build $(BUILD) --target clean
