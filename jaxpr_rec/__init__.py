from jaxpr_rec import criteria
