"""What slows a step down on a GPU, or fills it, fails the gate with its cause."""

PROJECT = """
    import contextlib, os, pytest, torch
    import torch.nn.functional as F
    from torch import nn
    from pytest_flops import spec

    IS_CHANGED = os.environ["CHANGED"] == "1"
    HISTORY = []

    class Layer(nn.Module):
        def __init__(self, fault):
            super().__init__()
            self.project, self.fault = nn.Linear(2048, 2048, bias=False), fault

        def forward(self, x):
            if self.fault == "sync" and IS_CHANGED:
                torch.cuda.synchronize()
            if self.fault == "float8" and not IS_CHANGED:
                left, right = (t.to(torch.float8_e4m3fn) for t in (x[0], self.project.weight))
                one = torch.ones((), device=x.device)
                return torch._scaled_mm(left, right.t(), one, one, out_dtype=x.dtype)[None]
            if self.fault != "mask":
                return self.project(x).tanh()
            q = self.project(x).view(1, -1, 16, 128).transpose(1, 2)
            mask = torch.ones(4096, 4096, dtype=torch.bool, device=x.device).tril()
            options = {"attn_mask": mask} if IS_CHANGED else {"is_causal": True}
            return F.scaled_dot_product_attention(q, q, q, **options).transpose(1, 2).flatten(2)

    def step(model, x, fault):
        offloads = fault == "offload" and not IS_CHANGED
        with torch.autograd.graph.save_on_cpu(True) if offloads else contextlib.nullcontext():
            output = model(x)
        output.sum().backward()
        if fault == "leak" and IS_CHANGED:
            HISTORY.append(output.detach())

    @pytest.mark.parametrize("fault", ["mask", "tf32", "float8", "offload", "sync", "leak"])
    def test_step(flops, fake_device, fault):
        fake_device("rtx4090")
        torch.set_float32_matmul_precision("highest" if IS_CHANGED else "high")
        dtype = "float32" if fault == "tf32" else "bfloat16"
        model = nn.Sequential(Layer(fault), Layer(fault)).to("cuda", getattr(torch, dtype))
        x = spec(1, 4096, 2048, dtype=dtype)
        if fault == "float8":
            flops.using(backward=False)(model, x)
        else:
            flops.using(step=True)(step, model, x, fault)
"""
CAUSES = {
    "mask": "flash*efficient*it has a mask",
    "tf32": "tf32 to float32*set_float32_matmul_precision",
    "float8": "float8_e4m3fn to bfloat16",
    "offload": "offloading was lost",
    "sync": "the host waits",
    "leak": "leak*16.0 MiB",
}


def test_each_regression_fails_with_its_cause(pytester, monkeypatch):
    pytester.makepyfile(test_net=PROJECT)
    monkeypatch.setenv("CHANGED", "0")
    pytester.runpytest_subprocess("--flops-update-baseline").assert_outcomes(passed=6)
    monkeypatch.setenv("CHANGED", "1")
    result = pytester.runpytest_subprocess("--tb=short")
    result.assert_outcomes(failed=6)
    for fault, cause in CAUSES.items():
        lines = [f"*_ test_step?{fault}? _*", f"*{cause}*"]
        result.stdout.fnmatch_lines(lines, consecutive=True)
