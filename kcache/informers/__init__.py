"""Keeps local copies of the server's objects, in client-go's terms.

    server -> listwatch, watch -> reflector -> writer -> cache (store)  -> listers, the engine
                                                      -> publisher      -> handlers
                                                      -> change log     -> served watches

`shared.SharedInformer` puts these together for one resource and scope. `pool` gives everyone who
asks for that scope the same one, and `handle` is one program's hold on it.
"""
