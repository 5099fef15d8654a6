"""MindSpore's msrun, made to end with its parent so that even SIGKILL leaves no rank behind."""

from tierkit.system.processes import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    from mindspore.parallel.cluster.run import main

    main()
