"""A build with or without CUDA, in a process that sees no GPU."""

import re


def test_the_cpu_works_and_the_gpu_is_refused_with_a_reason(run_python):
    code = """
        import softlane as sl

        class OnGpu:
            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self, **options):
                raise AssertionError

        sl.show_config()
        sl.cuda.check_errors()
        sl.cuda.empty_cache()
        for call in (lambda: sl.softmax(OnGpu()), sl.cuda.synchronize, sl.cuda.current_device):
            try:
                call()
            except RuntimeError as error:
                print(error)
        print(sl.cuda.is_available(), sl.cuda.device_count(), sl.softmax([1.0, 1.0]))
    """
    output = run_python(code, CUDA_VISIBLE_DEVICES="")
    reason = re.search(r"CUDA: +(not built.*|built with CUDA [\d.]+, but .+)", output)[1]
    assert output.count(f"cuda:0, but CUDA is not available ({reason}); use .to('cpu')") == 3
    assert output.endswith("False 0 [0.5 0.5]")
