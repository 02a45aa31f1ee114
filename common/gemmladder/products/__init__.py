"""The products, one `Product` record to a file or folder, and the machinery that serves them all.

| File | Job |
|---|---|
| `record.py` | what a product has to say about itself |
| `routing.py` | sends a call down the cheapest path that is right for it |
| `launching.py` | from tensors to a launch: one key and one foreign call |
| `replay.py` | skips the checks and views around a launch that it has seen before |
| `bridge.py` | gives a record's gradient to autograd |
| `operators.py` | makes a record a `torch.library` operator |
| `arguments.py`, `problems.py` | the checks and the `Problem`s that products have in common |
"""
