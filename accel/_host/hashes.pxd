cpdef of_small(tensor)
