"""The step of a narrow ONN on a CPU: one kernel, which needs neither torch nor the interpreter."""
