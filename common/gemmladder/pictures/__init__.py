"""Pictures of a lesson, drawn from what its file really does when it is traced. Needs no GPU.

`trace` reads the facts out of the traced `program`. `threads`, `banks`, `smem`, `pipeline` and
`order` each lay one picture out on a `canvas`, and `svg` writes it.
"""
