# The benchmarks' targets. The Makefile defines RUN, INSTALLED and ARGS.
BENCH = $(RUN) -m pytest benchmarks --quiet --benchmark-quiet

.PHONY: bench-shapes

bench-shapes: $(INSTALLED)-test
	$(BENCH) --suite=shapes $(ARGS)
