class T:
    init_std = 0.01
    noise_std = 0.01
    emb_damp = 1e-6
    lin_damp = 1.0
    mem_events = 1e6
    mem_sightings = 200
    ramp = 400
    min_batch = 64
    lr_power = 0.5
    lin_power = 1.0
