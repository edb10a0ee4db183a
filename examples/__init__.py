"""Programs that show how to use softlane. The benchmarks import one of them."""
