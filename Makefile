# Every target calls nox, which ci/bootstrap.py installs inside the checkout.
PYTHON ?= python3
ARGS ?=
# The tests and benchmarks call make again, and these ARGS are not meant for that call.
unexport ARGS
MAKEOVERRIDES =
NOX = .tools/bin/python -m nox
RUNS = $(foreach tier,cpu gpu ascend,$(foreach level,0 1 2 3 4,$(tier)-level$(level)))

.PHONY: help tools $(RUNS) test lint dist bench install-check versions pins ascend-dryrun

help:
	@echo 'make TIER-levelN     run every package; TIER is cpu, gpu or ascend, and N is 0 to 4'
	@echo '                     FRAMEWORK=mindspore==2.9.0 (or a wheel) or INTERPRETER=/path/bin/python picks a build'
	@echo 'make ascend-dryrun   take the Ascend tests through MindSpore on a stub of CANN'
	@echo 'make test            lint, types, the project'"'"'s own tests, and level0 on CPU and on the stub'
	@echo 'make lint            ruff and mypy only'
	@echo 'make dist            build the wheels into dist/'
	@echo 'make bench           time every feature beside its peer or baseline'
	@echo 'make install-check   install each package alone in three ways, and run its suite there'
	@echo 'make versions        run the suites on every supported framework release and Python'
	@echo 'make pins            resolve ci/pins/ again after a change of dependencies'
	@echo 'make tools           only install nox, as .tools/bin/nox'
	@echo 'ARGS="..." is passed on (to pytest for TIER-levelN); PYTHON=... chooses the interpreter.'

tools:
	@"$(PYTHON)" ci/bootstrap.py $(if $(filter file,$(origin PYTHON)),--keep-python)

$(RUNS): tools
	@$(NOX) -s tier -- $(subst -level, ,$@) $(ARGS)

test lint dist bench install-check versions pins ascend-dryrun: tools
	@$(NOX) -s $(subst -,_,$@) -- $(ARGS)
