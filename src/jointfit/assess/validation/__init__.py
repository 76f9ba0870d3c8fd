"""How well predictions hold on subjects whom the model has not seen."""
